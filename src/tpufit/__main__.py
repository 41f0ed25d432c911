from tpufit.cli import main

main()
