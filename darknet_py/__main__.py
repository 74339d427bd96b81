from darknet_py.cli.main import main

main()
