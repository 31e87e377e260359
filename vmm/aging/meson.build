lib_sources += files(
  'ager.c', 'ages.c', 'backoff.c', 'cgroup.c', 'doctor.c', 'kernel.c', 'limit.c', 'mglru.c', 'pages.c',
  'store.c')
