program_sources += files(
  'logger.c',
  'monitor.c',
  'route_jobs.c',
  'route_vm.c',
  'routes.c',
  'schema.c',
  'server.c',
  'sockets.c',
  'support.c',
)
