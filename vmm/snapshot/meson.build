lib_sources += files('bulk.c', 'checkpoint.c', 'child.c', 'format.c', 'fork.c', 'handler.c',
  'history.c', 'image.c', 'image_disk.c', 'inspect.c', 'instant.c', 'layer.c', 'lazy.c', 'pool.c',
  'prefetch.c', 'record.c', 'restore.c', 'save.c', 'spool.c', 'store_restore.c', 'store_save.c',
  'writer.c')
