trainer_needs = [config, data, engine]
trainer = declare_dependency(
  link_with: static_library('trainer', 'optimizer.c', 'packer.c', 'trainer.c',
    dependencies: trainer_needs),
  dependencies: trainer_needs,
)
