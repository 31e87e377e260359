lib_sources += files('address.c', 'dial.c', 'disks.c',
  'intake.c', 'link.c', 'listener.c', 'lookup.c',
  'peer.c', 'precopy.c', 'push.c', 'receive.c', 'sender.c', 'session.c', 'side.c', 'source.c',
  'target.c', 'tls.c', 'wire.c')
