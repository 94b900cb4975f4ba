// Writes the rows of Arrow's arrays as JSON.
#pragma once

#include <arrow/api.h>
#include <string>
#include <string_view>

class RowWriter {
  public:
    explicit RowWriter(size_t max_bytes) : max_bytes(max_bytes) {
    }

    // The text stays valid until the next call. `rows` must have passed ValidateFull.
    arrow::Result<std::string_view> write_row(const arrow::StructArray &rows, int64_t index);

  private:
    arrow::Status write(const arrow::Array &array, int64_t index);
    arrow::Status write_struct(const arrow::StructArray &array, int64_t index);
    arrow::Status write_map(const arrow::MapArray &array, int64_t index);
    arrow::Status write_extension(const arrow::ExtensionArray &array, int64_t index);
    template <class List> arrow::Status write_list(const arrow::Array &array, int64_t index);
    arrow::Status write_scalar(const arrow::Scalar &scalar);
    arrow::Status write_bytes(std::string_view bytes);
    arrow::Status write_time(std::string time);
    arrow::Status write_real(double real);
    arrow::Status append(std::string_view more);

    size_t max_bytes;
    std::string text;
};
