"""What a rank of a watched run executes: the user's script, with a trainer that records."""

import json
import os
import sys
import time
from pathlib import Path


def main(folder: Path, orders_text: str, program: list[str]) -> None:
    del sys.path[0]  # The working folder, whose files must not shadow what is imported here.
    import oddfleet.engine.trainer
    from oddfleet.launch import bootstrap
    from oddfleet.tools.verify.record import WatchedRun, WatchOrders
    from oddfleet.tools.verify.watch import Watch, shelter_files

    orders = WatchOrders(**json.loads(orders_text))

    def stop() -> None:
        """With no exception, after which a script might save. No rank leaves while another needs it."""
        (folder / f"{os.environ['RANK']}.stopped").touch()
        while len(list(folder.glob("*.stopped"))) < orders.ranks:
            time.sleep(0.02)
        sys.stdout.flush()
        os._exit(0)

    vars(oddfleet)["Trainer"] = vars(oddfleet.engine.trainer)["Trainer"] = Watch(
        orders, WatchedRun(folder), stop
    ).trainer_class()
    shelter_files(folder)
    os.dup2(2, 1)  # Standard output is the verdict's.
    bootstrap.main(program)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
