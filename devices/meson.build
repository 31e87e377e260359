lib_sources += files('console.c', 'devices.c', 'generation.c', 'uart.c')
