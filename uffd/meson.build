lib_sources += files('access.c', 'backing.c', 'kernel.c', 'pager.c', 'table.c')
