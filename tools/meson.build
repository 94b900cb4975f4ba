inspect = executable('inspect', 'inspect.c', dependencies: control, install: true)

programs = [coordinator, shardd, gend, traind, inspect]
