from onesdaug.cli.main import main

main()
