// Values are spelt as DuckDB spells them. A job's rows are known by their text, so it can resume
// with either reader.
#include "coordinator/data/arrow/row_writer.hpp"

#include <arrow/extension_type.h>
#include <arrow/util/float16.h>
#include <charconv>
#include <cmath>
#include <jansson.h>

using arrow::Status;
using arrow::Type;

template <class To, class From> static const To &as(const From &value) {
    return static_cast<const To &>(value);
}

Status RowWriter::append(std::string_view more) {
    text += more;
    return Status::OK();
}

// The fewest digits that read back as the same double, and never as an integer.
Status RowWriter::write_real(double real) {
    if (!std::isfinite(real))
        return append(std::isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity");
    bool is_plain = real == 0 || (std::fabs(real) >= 1e-6 && std::fabs(real) < 1e21);
    auto format = is_plain ? std::chars_format::fixed : std::chars_format::scientific;
    char digits[64];
    std::string number(digits, std::to_chars(digits, std::end(digits), real, format).ptr);
    if (is_plain)
        return append(number.find('.') == number.npos ? number + ".0" : number);
    size_t exponent = number.find('e') + 1;
    return append(number.substr(0, exponent) + std::to_string(atoi(&number[exponent])));
}

static std::string escape_bytes(std::string_view bytes) {
    std::string escaped;
    for (unsigned char byte : bytes) {
        bool is_plain = byte >= ' ' && byte <= '~' && byte != '\\' && byte != '\'' && byte != '"';
        char spelling[8];
        snprintf(spelling, sizeof spelling, is_plain ? "%c" : "\\x%02X", byte);
        escaped += spelling;
    }
    return escaped;
}

// Text stays text, in a binary column too. Any other bytes are spelt out.
Status RowWriter::write_bytes(std::string_view bytes) {
    bytes = bytes.empty() ? "" : bytes;
    json_t *string = json_stringn(bytes.data(), bytes.size());
    if (!string)
        string = json_string(escape_bytes(bytes).c_str());
    auto take = [](const char *part, size_t size, void *into) {
        static_cast<std::string *>(into)->append(part, size);
        return 0;
    };
    int failed = json_dump_callback(string, take, &text, JSON_ENCODE_ANY);
    json_decref(string);
    return failed ? Status::OutOfMemory("a text does not fit in memory") : Status::OK();
}

// 12:00:00.500Z becomes 12:00:00.5+00.
Status RowWriter::write_time(std::string time) {
    bool is_utc = time.ends_with('Z');
    if (is_utc)
        time.pop_back();
    if (time.find('.') != time.npos)
        time.erase(time.find_last_not_of('0') + 1);
    if (time.ends_with('.'))
        time.pop_back();
    return write_bytes(is_utc ? time + "+00" : time);
}

Status RowWriter::write_scalar(const arrow::Scalar &scalar) {
    Type::type id = scalar.type->id();
    if (arrow::is_base_binary_like(id) || arrow::is_binary_view_like(id) ||
        id == Type::FIXED_SIZE_BINARY)
        return write_bytes(as<arrow::BaseBinaryScalar>(scalar).view());
    if (arrow::is_integer(id) || id == Type::BOOL)
        return append(scalar.ToString());
    if (arrow::is_decimal(id))
        return write_real(strtod(scalar.ToString().c_str(), nullptr));
    if (arrow::is_temporal(id) || arrow::is_interval(id) || id == Type::DURATION)
        return write_time(scalar.ToString());
    return Status::NotImplemented("the type ", scalar.type->ToString(), " has no form in JSON");
}

template <class List> Status RowWriter::write_list(const arrow::Array &array, int64_t index) {
    const List &list = as<List>(array);
    text += '[';
    for (int64_t i = 0; i < list.value_length(index) && text.size() <= max_bytes; i++) {
        text += i ? "," : "";
        ARROW_RETURN_NOT_OK(write(*list.values(), list.value_offset(index) + i));
    }
    return append("]");
}

Status RowWriter::write_struct(const arrow::StructArray &array, int64_t index) {
    text += '{';
    for (int i = 0; i < array.num_fields(); i++) {
        const std::string &name = array.type()->field(i)->name();
        text += i ? "," : "";
        ARROW_RETURN_NOT_OK(write_bytes(name));
        text += ':';
        Status status = write(*array.field(i), index);
        if (!status.ok())
            return status.WithMessage(name, ": ", status.message());
    }
    return append("}");
}

Status RowWriter::write_map(const arrow::MapArray &array, int64_t index) {
    text += '{';
    for (int64_t i = 0; i < array.value_length(index) && text.size() <= max_bytes; i++) {
        int64_t entry = array.value_offset(index) + i;
        text += i ? "," : "";
        size_t start = text.size();
        ARROW_RETURN_NOT_OK(write(*array.keys(), entry));
        if (text[start] != '"') { // JSON's keys are strings
            std::string key = text.substr(start);
            text.resize(start);
            ARROW_RETURN_NOT_OK(write_bytes(key));
        }
        text += ':';
        ARROW_RETURN_NOT_OK(write(*array.items(), entry));
    }
    return append("}");
}

Status RowWriter::write_extension(const arrow::ExtensionArray &array, int64_t index) {
    std::string name = array.extension_type()->extension_name();
    if (name != "arrow.json" && name != "arrow.uuid")
        return write(*array.storage(), index);
    ARROW_ASSIGN_OR_RAISE(auto scalar, array.storage()->GetScalar(index));
    std::string_view bytes = as<arrow::BaseBinaryScalar>(*scalar).view();
    if (name == "arrow.uuid") {
        std::string uuid;
        for (size_t i = 0; i < bytes.size(); i++) {
            char digits[4];
            bool starts_group = i == 4 || i == 6 || i == 8 || i == 10;
            snprintf(digits, sizeof digits, starts_group ? "-%02x" : "%02x", (uint8_t)bytes[i]);
            uuid += digits;
        }
        return write_bytes(uuid);
    }
    json_error_t fault;
    size_t flags = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_t *value = json_loadb(bytes.data(), bytes.size(), flags, &fault);
    Status status = value ? append(bytes) : Status::Invalid("not valid JSON: ", fault.text);
    json_decref(value);
    return status;
}

Status RowWriter::write(const arrow::Array &array, int64_t index) {
    if (array.IsNull(index))
        return append("null");
    switch (array.type_id()) {
    case Type::STRING:
        return write_bytes(as<arrow::StringArray>(array).GetView(index));
    case Type::INT32: // lists of token ids are long, and a scalar for each is slow
        return append(std::to_string(as<arrow::Int32Array>(array).Value(index)));
    case Type::INT64:
        return append(std::to_string(as<arrow::Int64Array>(array).Value(index)));
    case Type::HALF_FLOAT:
        return write_real(
            arrow::util::Float16::FromBits(as<arrow::HalfFloatArray>(array).Value(index))
                .ToDouble());
    case Type::FLOAT:
        return write_real(as<arrow::FloatArray>(array).Value(index));
    case Type::DOUBLE:
        return write_real(as<arrow::DoubleArray>(array).Value(index));
    case Type::LIST:
        return write_list<arrow::ListArray>(array, index);
    case Type::LARGE_LIST:
        return write_list<arrow::LargeListArray>(array, index);
    case Type::FIXED_SIZE_LIST:
        return write_list<arrow::FixedSizeListArray>(array, index);
    case Type::LIST_VIEW:
        return write_list<arrow::ListViewArray>(array, index);
    case Type::LARGE_LIST_VIEW:
        return write_list<arrow::LargeListViewArray>(array, index);
    case Type::STRUCT:
        return write_struct(as<arrow::StructArray>(array), index);
    case Type::MAP:
        return write_map(as<arrow::MapArray>(array), index);
    case Type::EXTENSION:
        return write_extension(as<arrow::ExtensionArray>(array), index);
    case Type::DICTIONARY: {
        const auto &encoded = as<arrow::DictionaryArray>(array);
        return write(*encoded.dictionary(), encoded.GetValueIndex(index));
    }
    default: {
        ARROW_ASSIGN_OR_RAISE(auto scalar, array.GetScalar(index));
        return write_scalar(*scalar);
    }
    }
}

arrow::Result<std::string_view> RowWriter::write_row(const arrow::StructArray &rows,
                                                     int64_t index) {
    text.clear();
    ARROW_RETURN_NOT_OK(write_struct(rows, index));
    return std::string_view(text);
}
