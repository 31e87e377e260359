lib_sources += files('check.c', 'console.c', 'paging.c')
