# The library with its internal symbols still visible, for the tests.
internals = static_library('vmm-internals', lib_sources,
  include_directories: includes,
  dependencies: lib_deps,
  gnu_symbol_visibility: 'hidden',
  pic: true)

# Everything of the executable but main(), which the fuzzers bring themselves.
program_parts = static_library('vmm-program', program_sources,
  include_directories: includes,
  dependencies: program_deps)

if import('fs').exists('cli/main.c')
  executable('vmm', 'cli/main.c',
    include_directories: includes,
    dependencies: program_deps,
    link_with: [program_parts, internals],
    install: true)
endif
