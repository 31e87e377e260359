lib_sources += files('bulk.c', 'format.c', 'handler.c', 'history.c', 'image.c', 'inspect.c',
  'layer.c', 'lazy.c', 'parallel.c', 'prefetch.c', 'record.c', 'restore.c', 'save.c',
  'spool.c', 'staged.c', 'writer.c')
