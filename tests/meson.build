# Every unit/NAME_test.c is a test and every fuzz/NAME_fuzz.c a fuzzer. Other C files in those two
# folders are support code, open to both.
cmocka = dependency('cmocka', required: false)
if not cmocka.found()
  subdir_done()
endif

fs = import('fs')
found = run_command('find', 'unit', 'fuzz', '-maxdepth', '1', '-name', '*.c', check: true)
mains = []
support_sources = []
foreach source : found.stdout().split()
  if source.endswith('_test.c') or source.endswith('_fuzz.c')
    mains += source
  else
    support_sources += source
  endif
endforeach

test_deps = [lib_deps, program_deps, cmocka]
test_args = '-DFIXTURES="@0@"'.format(meson.current_source_dir() / 'fixtures')
test_support = static_library('test-support', support_sources,
  include_directories: includes, dependencies: test_deps, c_args: test_args, install: false)
subdir('unit')
subdir('fuzz')

if not get_option('fuzz') and get_option('b_sanitize') == 'none'
  subdir('threads')
  executable('pager-alone', 'bench/pager_alone.c',
    include_directories: includes, dependencies: lib_deps, link_with: internals)
endif

if not get_option('fuzz')
  executable('streams', 'lab/streams.c', link_args: ['-static', '-s'], override_options: 'b_sanitize=none')
  shared_library('nss_probe', 'integration/nss_probe.c', soversion: 2,
    override_options: 'b_sanitize=none')
  shared_library('intruder', 'integration/intruder.c', '../vmm/common/unix_socket.c',
    include_directories: includes, override_options: 'b_sanitize=none')
  executable('names-embedder', 'integration/names_embedder.c',
    include_directories: public_includes, link_with: static)
  executable('vmm-small-blocks', '../vmm/cli/main.c', 'integration/small_blocks.c',
    include_directories: includes, dependencies: test_deps, link_args: detour_args,
    link_with: [program_parts, internals])
endif
