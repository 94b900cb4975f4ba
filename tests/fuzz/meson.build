fuzz_needs = [checkpoint, config, control, data, text, weights]
fuzz_shared = static_library('fuzz', 'fuzz.c', dependencies: fuzz_needs)

# Every build compiles the targets. Only tools/fuzz links them, which takes Clang's libFuzzer.
foreach name : ['config', 'csv', 'json', 'manifest', 'message', 'pickle', 'response', 'safetensors',
                'template', 'tokenizer', 'torch', 'yaml']
  fuzz_mutator = name in ['config', 'manifest', 'tokenizer'] ? ['mutate.c'] : []
  fuzz_target = static_library('fuzz-' + name, name + '.c', fuzz_mutator, dependencies: fuzz_needs)
  if cc.get_id() == 'clang'
    executable(name, link_whole: fuzz_target, link_with: fuzz_shared, dependencies: fuzz_needs,
      link_args: '-fsanitize=fuzzer', build_by_default: false)
  endif
endforeach
