lib_sources += files('loader.c', 'shortfall.c')
subdir(arch)
