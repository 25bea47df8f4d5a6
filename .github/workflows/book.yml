name: Test and publish

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: book-${{ github.ref }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # The runner has Chrome, so the site tests need no browser of their own.
      - run: make test
      - name: Build the site with its source and Colab buttons
        run: make book
        env:
          BOOK_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - uses: actions/checkout@v7
      - id: pages
        uses: actions/deploy-pages@v5
      - name: Replace the branch that Colab opens
        env:
          SITE: ${{ steps.pages.outputs.page_url }}
        run: |
          python3 scripts/colab_notebooks.py "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            "$GITHUB_SHA" "$SITE" "$RUNNER_TEMP/notebooks"
          git switch --orphan colab
          cp -r "$RUNNER_TEMP/notebooks" .
          git add notebooks
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --message "Prepare the chapters of $GITHUB_SHA for Colab"
          git push --force origin colab
