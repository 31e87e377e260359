lib_sources += files('boot.c', 'fdt.c', 'gic.c', 'platform.c', 'registers.c', 'rtc.c')
lib_deps += cc.find_library('fdt')
