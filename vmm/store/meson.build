# Without these libraries everything else is still built.
store_deps = [lib_deps, libraries['gnutls']]
has_store = true
foreach name, version : {'libzstd': '1.4', 'libcurl': '7.75', 'expat': '2.4'}
  library = dependency(name, version: '>= ' + version, required: false)
  store_deps += library
  if not library.found()
    has_store = false
    message('stores need @0@ @1@; see docs/install.md'.format(name, version))
  endif
endforeach
if not has_store
  subdir_done()
endif

store_parts = static_library('vmm-store',
  'bucket_folder.c', 'bucket_s3.c', 'cache.c', 'collect.c', 'head.c', 'home.c', 'manifest.c',
  'packer.c', 'pin.c', 'reader.c', 'restore.c', 'save.c', 'seal.c', 'store.c', 'survey.c',
  include_directories: includes,
  dependencies: store_deps)
if not get_option('fuzz')
  executable('vmm-store', 'main.c',
    include_directories: includes,
    dependencies: store_deps,
    link_with: [store_parts, internals],
    install: true,
    install_dir: get_option('bindir') / '..' / 'lib' / 'vmm')
endif
