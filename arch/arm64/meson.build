lib_sources += files(
  'baseline.c',
  'boot.c',
  'fdt.c',
  'gic.c',
  'identity.c',
  'model.c',
  'platform.c',
  'registers.c',
  'rtc.c',
)
lib_deps += cc.find_library('fdt')
