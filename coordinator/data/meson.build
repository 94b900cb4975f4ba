subdir('arrow')

data_needs = [base, terminal, config, text, zlib, xxhash, threads, dl]
data = declare_dependency(
  link_with: static_library('data', 'build.c', 'columns.c', 'dataset.c', 'encode.c', 'hub_split.c',
    'messages.c', 'mixture.c', 'notices.c', 'preamble.c', 'precheck.c', 'prepare.c', 'prompt.c',
    'prompt_template.c', 'row.c', 'sample.c', 'saved_folder.c', 'source.c', 'source_arrow.c',
    'source_duckdb.c', 'source_json.c', 'source_nulls.c', 'source_table.c', 'splits.c', 'spool.c',
    'stream.c', 'turns.c', 'unused.c', dependencies: data_needs),
  dependencies: data_needs,
)
