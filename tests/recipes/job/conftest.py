from tests.recipes.tasks.conftest import chat_file, image_folder, text_file  # noqa: F401
