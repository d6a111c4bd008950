from headrace.deploy.cli import main

main()
