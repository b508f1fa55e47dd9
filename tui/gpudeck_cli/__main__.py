from gpudeck_cli.main import main

raise SystemExit(main())
