# Plumbing that the library and the executable each have a copy of.
common_sources = files('cmdline.c', 'gunzip.c', 'store_wire.c', 'unix_socket.c')
lib_sources += common_sources
program_sources += common_sources
program_deps += libraries['zlib']
