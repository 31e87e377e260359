lib_sources += files('doctor.c', 'job.c', 'sandbox.c', 'stats.c', 'units.c', 'vm.c')
foreach f : ['aging.c', 'devices.c', 'exec.c', 'migrate.c', 'snapshot.c', 'stress.c']
  if import('fs').exists(f)
    lib_sources += files(f)
  endif
endforeach
