from ibtestbed.cli.app import main

main()
