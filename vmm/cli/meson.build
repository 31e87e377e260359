program_sources += files(
  'boot.c',
  'client.c',
  'cmd_control.c',
  'cmd_doctor.c',
  'cmd_exec.c',
  'cmd_firecracker.c',
  'cmd_heat.c',
  'cmd_migrate.c',
  'cmd_run.c',
  'cmd_snapshot.c',
  'cmd_stress.c',
  'cmd_top.c',
  'cmd_upgrade.c',
  'command.c',
  'ending.c',
  'foreground.c',
  'host.c',
  'name.c',
  'notify.c',
  'output.c',
  'plot.c',
  'predecessor.c',
  'stress_report.c',
  'terminal.c',
)

install_man('vmm.1')
install_data('vmm.bash',
  rename: 'vmm',
  install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('../../docs/openapi.yaml', '../../docs/vmm@.service',
  install_dir: get_option('datadir') / 'vmm')
