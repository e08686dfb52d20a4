from jaxrl_offline.cli import main

main()
