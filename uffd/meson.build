lib_sources += files('abilities.c', 'access.c', 'aging.c', 'alias.c', 'attach.c', 'backing_anon.c',
  'backing_aside.c', 'backing_file.c', 'backing_shared.c', 'block.c', 'capture.c',
  'fault.c', 'fetch.c', 'install.c', 'kernel.c', 'mapping.c', 'owed.c', 'pager.c', 'prefetch.c',
  'queues.c', 'state.c', 'table.c', 'walk.c')
