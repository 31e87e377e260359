program_sources += files(
  'logger.c',
  'monitor.c',
  'sockets.c',
  'support.c',
)
