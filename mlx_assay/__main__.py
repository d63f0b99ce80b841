from mlx_assay.cli import main

main()
