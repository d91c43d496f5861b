// Resolves a path as C++ does, and lists what is there.
#include <filesystem>
#include <iostream>

int main(int, char **argv)
{
	std::cout << std::filesystem::canonical(argv[1]).string() << '\n';
	for (const auto &entry : std::filesystem::directory_iterator(argv[1]))
		std::cout << "has " << entry.path().filename().string() << '\n';
}
