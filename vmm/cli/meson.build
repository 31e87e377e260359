program_sources += files(
  'cmd_run.c',
  'command.c',
  'ending.c',
  'foreground.c',
  'host.c',
  'terminal.c',
)
