# Without -Dfuzz they are only compiled, so that the compiler and the linters still see them.
foreach source : mains
  if source.endswith('_fuzz.c')
    options = {'include_directories': includes, 'dependencies': test_deps, 'c_args': test_args}
    if get_option('fuzz')
      executable(fs.stem(source), fs.name(source),
        link_with: [test_support, program_parts, store_parts, internals],
        link_args: ['-fsanitize=fuzzer', detour_args],
        kwargs: options)
    else
      static_library(fs.stem(source), fs.name(source), kwargs: options)
    endif
  endif
endforeach
