program_sources += files(
  'boot.c',
  'client.c',
  'cmd_control.c',
  'cmd_cp.c',
  'cmd_doctor.c',
  'cmd_exec.c',
  'cmd_firecracker.c',
  'cmd_fork.c',
  'cmd_heat.c',
  'cmd_image.c',
  'cmd_logs.c',
  'cmd_migrate.c',
  'cmd_run.c',
  'cmd_snapshot.c',
  'cmd_store.c',
  'cmd_stress.c',
  'cmd_top.c',
  'cmd_upgrade.c',
  'command.c',
  'confine.c',
  'copy.c',
  'detach.c',
  'detour.c',
  'ending.c',
  'foreground.c',
  'grants.c',
  'home.c',
  'host.c',
  'idle.c',
  'image.c',
  'name.c',
  'notify.c',
  'output.c',
  'plot.c',
  'porter.c',
  'porter_serve.c',
  'predecessor.c',
  'spawn.c',
  'stress_report.c',
  'template.c',
  'terminal.c',
  'user.c',
  'user_net.c',
)

# For whatever links those; see detour.h.
detour_args = []
foreach call : ['bind', 'linkat', 'mkdir', 'open64', 'openat64', 'renameat', 'unlink', 'unlinkat']
  detour_args += '-Wl,--wrap=' + call
endforeach

install_man('vmm.1')
install_data('vmm.bash',
  rename: 'vmm',
  install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('../../docs/openapi.yaml', '../../docs/vmm@.service',
  install_dir: get_option('datadir') / 'vmm')
