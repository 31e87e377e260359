lib_sources += files('loader.c')
subdir(arch)
