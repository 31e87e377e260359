foreach source : mains
  if source.endswith('_test.c') and not get_option('fuzz')
    name = fs.stem(source)
    test(name, executable(name, fs.name(source),
        include_directories: includes,
        dependencies: test_deps,
        c_args: test_args,
        link_args: detour_args,
        link_with: [test_support, program_parts, internals]),
      timeout: 300)
  endif
endforeach
