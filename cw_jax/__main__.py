from cw_jax.cli import main

raise SystemExit(main())
