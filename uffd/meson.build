lib_sources += files('access.c', 'aging.c', 'backing.c', 'block.c', 'capture.c', 'fault.c',
  'install.c', 'kernel.c', 'pager.c', 'prefetch.c', 'queues.c', 'rwp.c', 'source.c', 'table.c')
