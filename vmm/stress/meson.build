lib_sources += files('aging.c', 'check.c', 'guest.c', 'locks.c', 'paging.c')
