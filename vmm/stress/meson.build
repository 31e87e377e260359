lib_sources += files('aging.c', 'check.c', 'guest.c', 'paging.c')
