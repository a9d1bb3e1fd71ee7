from sureframe.cli.app import main

main()
