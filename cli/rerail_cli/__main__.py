from rerail_cli.main import main

main()
