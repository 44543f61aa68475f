#include "worker/hub/sha256.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/units.h"

namespace stoker::hub {

std::string sha256_of_file(const fs::path& path) {
  const auto check = [](bool worked) {
    if (!worked) fail("OpenSSL cannot compute a SHA-256");
  };
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  check(context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1);

  const UniqueFd file = open_file(path, O_RDONLY);
  std::vector<char> buffer(kMiB);
  while (const ssize_t bytes = TEMP_FAILURE_RETRY(::read(file.get(), buffer.data(), buffer.size()))) {
    if (bytes < 0) fail_errno("cannot read {}", path.string());
    check(EVP_DigestUpdate(context.get(), buffer.data(), bytes) == 1);
  }

  std::array<unsigned char, 32> digest{};
  check(EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) == 1);
  std::string digits;
  for (const unsigned char byte : digest) digits += formatted("{:02x}", byte);
  return digits;
}

}  // namespace stoker::hub
