from headcam.cli.main import main

main()
