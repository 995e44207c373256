from opforge._cli import main

raise SystemExit(main())
