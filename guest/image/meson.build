foreach name : ['__main__.py', 'cache.py', 'disk.py', 'errors.py', 'source.py', 'tree.py']
  configure_file(input: name, output: name, copy: true, install: true,
    install_dir: get_option('bindir') / '..' / 'lib' / 'vmm' / 'image')
endforeach
