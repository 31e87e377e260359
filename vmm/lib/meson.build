lib_sources += files(
  'aging.c',
  'devices.c',
  'doctor.c',
  'exec.c',
  'job.c',
  'migrate.c',
  'sandbox.c',
  'snapshot.c',
  'stats.c',
  'stress.c',
  'units.c',
  'vm.c',
)
