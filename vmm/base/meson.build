lib_sources += files(
  'abi.c',
  'bitmap.c',
  'codec.c',
  'error.c',
  'file.c',
  'histogram.c',
  'log.c',
  'loop.c',
  'ring.c',
  'state.c',
  'thread.c',
  'util.c',
)
