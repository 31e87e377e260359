lib_sources += files(
  'ager.c', 'ages.c', 'backoff.c', 'cgroup.c', 'doctor.c', 'evict.c', 'huge.c', 'kernel.c', 'limit.c',
  'mglru.c', 'need.c', 'pages.c', 'plan.c', 'store.c', 'thrift.c', 'wake.c', 'watch.c')
