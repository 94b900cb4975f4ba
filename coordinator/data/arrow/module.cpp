// Opens a Parquet file, or either form of Arrow file, and hands over its rows a batch at a time.
#include "coordinator/data/arrow/module.h"

#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <parquet/arrow/reader.h>

#include "coordinator/data/arrow/row_writer.hpp"

using arrow::Status;
using File = std::shared_ptr<arrow::io::ReadableFile>;

constexpr int64_t PARQUET_BATCH_ROWS = 256, PARQUET_BUFFER_BYTES = 1 << 20;

static json_t *describe_type(const arrow::DataType &type) {
    if (type.id() == arrow::Type::STRUCT) {
        json_t *fields = json_object();
        for (const auto &field : type.fields())
            json_object_set_new(fields, field->name().c_str(), describe_type(*field->type()));
        return fields;
    }
    bool is_list = type.id() != arrow::Type::MAP &&
                   (arrow::is_list_like(type.id()) || arrow::is_list_view(type.id()));
    return is_list ? json_pack("[o]", describe_type(*type.field(0)->type())) : json_null();
}

static Status take_batches(const arrow_request &request, const arrow::Schema &schema,
                           arrow::RecordBatchIterator batches) {
    auto release = [](json_t *value) { json_decref(value); };
    std::unique_ptr<json_t, decltype(release)> type(
        describe_type(arrow::StructType(schema.fields())));
    RowWriter writer(request.max_row_bytes);
    int64_t place = 0;
    for (auto next : batches) {
        ARROW_ASSIGN_OR_RAISE(auto batch, next);
        // The readers trust a file's offsets, so a damaged one would lead outside its buffers.
        ARROW_RETURN_NOT_OK(batch->ValidateFull());
        ARROW_ASSIGN_OR_RAISE(auto rows, batch->ToStructArray());
        for (int64_t i = 0; i < rows->length(); i++) {
            place++;
            auto row = writer.write_row(*rows, i);
            if (!row.ok())
                return Status::Invalid("row ", place, ": ", row.status().message());
            if (!request.take(request.context, row->data(), row->size(), type.get()))
                return Status::OK();
        }
    }
    return Status::OK();
}

// With these settings memory holds a batch, however large a row group is, and no thread starts.
static Status read_parquet(const arrow_request &request, const File &file) {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    pages.set_buffer_size(PARQUET_BUFFER_BYTES);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties columns(/*use_threads=*/false);
    columns.set_pre_buffer(false);
    columns.set_batch_size(PARQUET_BATCH_ROWS);
    columns.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    ARROW_RETURN_NOT_OK(builder.Open(file, pages));
    ARROW_ASSIGN_OR_RAISE(auto reader, builder.properties(columns)->Build());
    ARROW_ASSIGN_OR_RAISE(auto batches, reader->GetRecordBatchReader());
    return take_batches(request, *batches->schema(),
                        arrow::MakeFunctionIterator([&] { return batches->Next(); }));
}

// `datasets` writes Arrow's stream format, and pandas and Polars its file format, under one
// extension. Only the second starts with a signature.
static Status read_arrow(const arrow_request &request, const File &file) {
    constexpr std::string_view signature = "ARROW1";
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.use_threads = false;
    ARROW_ASSIGN_OR_RAISE(auto start, file->ReadAt(0, signature.size()));
    ARROW_RETURN_NOT_OK(file->Seek(0));
    if (start->ToString() != signature) {
        ARROW_ASSIGN_OR_RAISE(auto stream,
                              arrow::ipc::RecordBatchStreamReader::Open(file, options));
        return take_batches(request, *stream->schema(),
                            arrow::MakeFunctionIterator([&] { return stream->Next(); }));
    }
    ARROW_ASSIGN_OR_RAISE(auto reader, arrow::ipc::RecordBatchFileReader::Open(file, options));
    int index = 0;
    auto next = [&]() -> arrow::Result<std::shared_ptr<arrow::RecordBatch>> {
        if (index == reader->num_record_batches())
            return nullptr;
        return reader->ReadRecordBatch(index++);
    };
    return take_batches(request, *reader->schema(), arrow::MakeFunctionIterator(next));
}

static Status read_file(const arrow_request &request) try {
    ARROW_ASSIGN_OR_RAISE(File file, arrow::io::ReadableFile::Open(request.path));
    return request.is_parquet ? read_parquet(request, file) : read_arrow(request, file);
} catch (const std::exception &exception) {
    return Status::IOError(exception.what());
}

bool baton_arrow_read(const arrow_request *request, struct error *error) {
    Status status = read_file(*request);
    std::string cause = status.message().substr(0, status.message().find('\n'));
    return status.ok() || error_set(error, "%s", cause.c_str());
}
