# This workflow runs fi_pingpong between two containers of your image, and checks that the cards carried its traffic.
# To use it, copy it to .github/workflows. actionlint accepts it, but it has not been run on GitHub.
name: EFA tests
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    env:
      SOFTEFA_FABRIC: /tmp/fabric
    steps:
      - uses: actions/checkout@v4
      - name: Install softefa
        env:
          # Set this repository variable to the URL of a git repository that holds softefa.
          SOFTEFA_GIT_URL: ${{ vars.SOFTEFA_GIT_URL }}
        run: cargo install --locked --git "$SOFTEFA_GIT_URL" softefa
      - name: Build your image
        run: docker build -t under-test .
      - name: Start the fabric
        run: |
          softefa serve --nodes 2 &
          softefa status --wait 10
      - name: Test across two containers
        run: |
          read -ra node0 <<< "$(softefa docker-args --node node0)"
          read -ra node1 <<< "$(softefa docker-args --node node1)"
          docker network create test
          docker run -d --network test --name node0 "${node0[@]}" under-test fi_pingpong -p efa -e rdm -c
          until docker exec node0 grep -q :B9E8 /proc/net/tcp; do sleep 1; done
          docker run --network test "${node1[@]}" under-test fi_pingpong -p efa -e rdm -c node0
      - name: Check that the cards carried it
        run: softefa status --json | jq -e '.traffic | length > 0'
