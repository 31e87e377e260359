lib_sources += files('assemble.c', 'boot_file.c', 'config.c', 'job.c', 'machine.c')
